// The class name field, and hints about similar names.

import { getElement, quoteName } from "./common.js";
import { showMessage } from "./messages.js";
import { onClassRename, server } from "./server.js";

const field = getElement("name");
const foldName = (name) => name.normalize("NFKC").toLowerCase().replace(/[\s_-]+/g, "");
let isSuggestion = false;

field.oninput = () => (isSuggestion = false);
onClassRename((oldName, newName) => field.value.trim() === oldName && (field.value = newName));

/** Return the name that the user typed or selected, or null. */
export const getChosenName = () => (field.value.trim() && !isSuggestion ? field.value : null);

export function chooseName(name) {
  field.value = name;
  isSuggestion = false;
  field.focus();
}

/** Show `name` as the default of the next dialog, unless the user has chosen a name. */
export function suggestName(name) {
  if (getChosenName() !== null) return;
  field.value = name;
  isSuggestion = true;
}

/** Return the text of the field. If it is blank, ask the user for a name and return null. */
export function requireClassName() {
  if (field.value.trim()) return field.value;
  showMessage("hint", "Name the object first.");
  setTimeout(() => field.focus()); // after the click has focused its button
  return null;
}

/** Return a sentence about another class whose name differs from `name` only in case or separators, or null. */
export function getSimilarNameHint(name) {
  const foldedName = foldName(name);
  const similar = name && server.classes.find((entry) => entry.name !== name && foldName(entry.name) === foldedName);
  return similar ? `Note that ${quoteName(similar.name)} is a separate class.` : null;
}
