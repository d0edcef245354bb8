// Class colors. The browser stores each class's palette index, so that it survives reloads and gallery changes.

import { onClassRename, onServerChange, server } from "./server.js";

// Light enough for black text, and ordered so that the first colors differ most.
const PALETTE = [
  "#3ddc84", "#ff6b6b", "#5aa9ff", "#ffe14d", "#e58cff", "#ff9f1c", "#4ff0f0", "#ffffff",
  "#ff5fc8", "#a6ff1c", "#b8946c", "#1fb0a8", "#ffc4c4", "#9d8cff", "#a8a820", "#a9b4bd",
];
const GOLDEN_ANGLE_DEGREES = 137.5;
const indexByName = new Map(JSON.parse(localStorage.colorIndices ?? "[]"));

onClassRename((oldName, newName) => indexByName.has(oldName) && indexByName.set(newName, indexByName.get(oldName)));
onServerChange(() => [server.error, server.classes.map(({ name }) => name)], assignColors);

/** Set the CSS property `--color` of `target` to the color of the class `name`, and return `target`. */
export function setClassColor(target, name) {
  if (!indexByName.has(name)) assignFreeIndices([name]); // a result can precede the next poll of the classes
  const index = indexByName.get(name);
  target.style.setProperty("--color", PALETTE[index] ?? `hsl(${GOLDEN_ANGLE_DEGREES * index} 85% ${58 + 12 * (index % 3)}%)`);
  return target;
}

/** Free the colors of removed classes, and give one to each new class, oldest first. */
function assignColors() {
  if (server.error) return;
  const names = new Set([...server.classes].sort((a, b) => a.photos[0] - b.photos[0]).map(({ name }) => name));
  for (const name of indexByName.keys()) if (!names.has(name)) indexByName.delete(name);
  assignFreeIndices([...names].filter((name) => !indexByName.has(name)));
  localStorage.colorIndices = JSON.stringify([...indexByName]);
}

function assignFreeIndices(names) {
  const usedIndices = new Set(indexByName.values());
  let index = 0;
  for (const name of names) {
    while (usedIndices.has(index)) index++;
    indexByName.set(name, index++);
  }
}
