// A table of records with fixed columns. Its value is the rows, as JSON.
import { button, fill, h, iconButton, toast } from "./dom.js";
import { kept } from "./storage.js";

const COLUMNS = { context: "Context", question: "Question", answer: "Answer" };
const emptyRow = () => ({ context: "", question: "", answer: "" });

export function mount(element, props) {
  const rows = kept.get("records") ?? [emptyRow()];
  const list = h("div.records");
  element.append(list, button("Add a row", add));
  props.value = JSON.stringify(rows);
  draw();

  function save() {
    kept.set("records", rows);
    props.value = JSON.stringify(rows);
  }

  function splice(...change) {
    rows.splice(...change);
    save();
    draw();
  }

  function add() {
    splice(rows.length, 0, emptyRow());
    list.lastChild.querySelector("textarea").focus();
  }

  function cell(row, number, column) {
    const ariaLabel = `${COLUMNS[column]} of row ${number}`;
    const box = h("textarea.field", { rows: 2, value: row[column], ariaLabel });
    box.oninput = () => {
      row[column] = box.value;
      save();
    };
    return h("label", {}, h("span.remark", {}, COLUMNS[column]), box);
  }

  function draw() {
    const drawRow = (row, at) =>
      h(
        "div.record",
        {},
        h("span.remark", {}, `${at + 1}`),
        Object.keys(COLUMNS).map((column) => cell(row, at + 1, column)),
        iconButton("trash", `Remove row ${at + 1}`, () => {
          splice(at, 1);
          toast(`Row ${at + 1} was removed.`, { undo: () => splice(at, 0, row) });
        }),
      );
    fill(list, rows.map(drawRow));
  }
}
