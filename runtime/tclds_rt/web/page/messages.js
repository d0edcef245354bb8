// Status messages. Each operation has its own element, so that concurrent operations do not overwrite each other's.

import { cloneTemplate, getElement } from "./common.js";

const list = getElement("messages");
const LIFETIME_SECONDS = { hint: 6, done: 30 };
const MAX_COUNT = { hint: 1, done: 2 };

/** Return a new message of `kind` "hint", "done", "busy" or "error". The caller removes a busy one, and the user an error. */
export function showMessage(kind, text, onUndo = null) {
  const message = cloneTemplate("message");
  message.classList.add(kind);
  message.querySelector("p").textContent = text;
  message.querySelector(".dismiss").onclick = () => message.remove();
  message.querySelector(".undo").hidden = !onUndo;
  message.querySelector(".undo").onclick = () => {
    message.remove();
    onUndo();
  };
  for (const older of list.children) if (older.matches(".error") && older.textContent === message.textContent) older.remove();
  list.querySelector(".hint")?.remove();
  list.append(message);
  for (const older of [...list.querySelectorAll(`.${kind}`)].reverse().slice(MAX_COUNT[kind] ?? Infinity)) older.remove();
  list.scrollTop = message.offsetTop;
  if (kind in LIFETIME_SECONDS) setTimeout(() => message.remove(), 1000 * LIFETIME_SECONDS[kind]);
  return message;
}

/** Show `text` while `operation` runs, and return its result. */
export async function runWithProgress(text, operation) {
  const message = showMessage("busy", text);
  try {
    return await operation();
  } finally {
    message.remove();
  }
}

/** Wrap `handler`, so that its error is shown as a message that starts with `prefix`. */
export const withErrorMessage = (prefix, handler) => async (...args) => {
  try {
    await handler(...args);
  } catch (error) {
    showMessage("error", `${error.isOutcomeUnknown ? "The change may or may not have been made" : prefix}: ${error.message}.`);
  }
};
