// Every custom component. Gradio mounts a tab's when it is first opened, when the server may be away,
// so they are all loaded together with the page.
export { mount as arena } from "./arena.js";
export { mount as chat } from "./chat.js";
export { mount as compare } from "./compare.js";
export { mount as fleet } from "./fleet.js";
export { mount as header } from "./header.js";
export { mount as picker } from "./picker.js";
export { mount as records } from "./records.js";
export { mount as results } from "./results.js";
export { mount as upload } from "./upload.js";
