// Modal dialogs. Each call creates its own dialog element, so that input cannot reach another caller.

import { cloneTemplate, formatSentence, setText, waitForEvent } from "./common.js";
import { showMessage } from "./messages.js";

/** Return the result of `onSubmit`, or null if the user cancels. If `onSubmit` throws, the dialog stays open with its input. */
export async function showDialog(title, options) {
  const { detail, content = [], submitLabel, style = "primary", cancelLabel = "Cancel", onSubmit = () => true } = options;
  const dialog = cloneTemplate("dialog");
  const [cancelButton, submitButton] = dialog.querySelectorAll("button");
  let result = null;
  let isSubmitting = false;
  dialog.ariaLabel = dialog.querySelector("h2").textContent = title;
  setText(dialog.querySelector(".detail"), detail);
  dialog.querySelector(".detail").after(...content);
  setText(cancelButton, cancelLabel);
  Object.assign(submitButton, { textContent: submitLabel, className: style });
  cancelButton.onclick = () => dialog.close();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    if (isSubmitting) return;
    isSubmitting = true;
    try {
      result = await onSubmit();
      dialog.close();
    } catch (error) {
      if (dialog.open) setText(dialog.querySelector(".error-text"), formatSentence(error.message));
      else showMessage("error", formatSentence(error.message));
    }
    isSubmitting = false;
  };
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input[type=text]")?.select();
  await waitForEvent(dialog, "close");
  dialog.remove();
  return result;
}

/** Show a dialog with one text field. `onSubmit` receives the text, which is never blank. */
export function promptText(title, { value = "", onSubmit = (text) => text, ...options }) {
  const field = Object.assign(cloneTemplate("field"), { value, ariaLabel: title });
  const validateAndSubmit = () => {
    if (!field.value.trim()) throw new Error("type something first");
    return onSubmit(field.value);
  };
  return showDialog(title, { ...options, content: [field], onSubmit: validateAndSubmit });
}
