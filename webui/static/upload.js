// Picks one file of records. Its value is the file's name and its bytes in Base64, as JSON.
import { dataUrl } from "./attachments.js";
import { button, filePicker, fill, h, notice } from "./dom.js";

const MAX_MEGABYTES = 32;

export function mount(element, props) {
  const chosen = h("div.remark.chosen-file", {}, "Text, JSON, JSON Lines, CSV, TSV, YAML, .xlsx or .ods");
  const picker = filePicker(button("Choose a file"), ([file]) => file && take(file), { multiple: false });
  element.append(h("div.buttons", {}, picker, chosen));

  async function take(file) {
    props.value = "";
    try {
      if (file.size > MAX_MEGABYTES * 2 ** 20) {
        throw new Error(`${file.name} is too large to check here. The limit is ${MAX_MEGABYTES} MB.`);
      }
      const [, data = ""] = (await dataUrl(file)).split(",");
      props.value = JSON.stringify({ name: file.name, data });
      fill(chosen, file.name);
    } catch (error) {
      fill(chosen, notice(error.message));
    }
  }
}
