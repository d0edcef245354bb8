// The choice between Classify and Find. It lasts for the browser tab.

import { getElement } from "./common.js";
import { onServerChange, server } from "./server.js";

const group = getElement("tasks");
const hasBoxes = () => server.classes.some(({ boxes }) => boxes.length);

/** Return "classify" or "find", the API's names of the tasks. */
export const getTask = () => group.querySelector(":checked").value;
export const onTaskChange = (listener) => group.addEventListener("change", listener);

export function selectTask(task) {
  if (task === getTask()) return;
  group.querySelector(`[value=${task}]`).checked = true;
  group.dispatchEvent(new Event("change"));
}

/** Restore the tab's task. A tab without one selects Find for a gallery with boxes, which come from whole scenes. */
export function initTasks() {
  onTaskChange(() => (sessionStorage.task = getTask()));
  if (sessionStorage.task) selectTask(sessionStorage.task);
  onServerChange(hasBoxes, () => hasBoxes() && !sessionStorage.task && selectTask("find"));
}
