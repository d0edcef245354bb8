// Enrollment from files. Where their class is ambiguous, a dialog asks the user.

import { requestJson } from "./api.js";
import { cloneTemplate, formatCount, getElement, quoteName } from "./common.js";
import { promptText, showDialog } from "./dialogs.js";
import { createEnrollment, sendEnrollments } from "./enrollment.js";
import { createFormData, filterImages, getDirectory } from "./files.js";
import { withErrorMessage } from "./messages.js";
import { suggestName } from "./names.js";

/** Enroll `uploads`. `name` is the class that the user chose, or null. A tree of class directories overrides it. */
export const enrollUploads = withErrorMessage("Nothing was added", async (uploads, name = null) => {
  const images = filterImages(uploads);
  const groups = images.some(getDirectory) ? await promptForDirectories(images, name) : await promptForFiles(images, name);
  if (!groups) return;
  const isEnrolled = await sendEnrollments(...groups.map((group) => createEnrollment(group.name, { body: createFormData(group.images) })));
  if (groups.length === 1 && name === null) suggestName(isEnrolled ? "" : groups[0].name); // a retry needs no typing
});

async function promptForFiles(images, name) {
  const title = images.length > 1 ? `What do these ${images.length} photos show?` : `What does ${images[0].path} show?`;
  name ??= await promptText(title, { submitLabel: "Teach", value: getElement("name").value });
  return name === null ? null : [{ name, images }];
}

async function promptForDirectories(images, name) {
  const groups = await groupByClass(images);
  if (!groups.size) throw new Error("the folder holds no images");
  const [firstGroup] = groups.values();
  if (groups.size === 1 && name !== null) {
    const title = `Add the ${formatCount(firstGroup.length, "photo")} of this folder to ${quoteName(name)}?`;
    return (await showDialog(title, { submitLabel: "Teach" })) && [{ name, images: firstGroup }];
  }
  const rows = [...groups].map(([inferredName, classImages]) => createClassRow(inferredName, classImages));
  const onSubmit = () => {
    const namedGroups = rows.map(({ field, images }) => ({ name: field.value, images })).filter((group) => group.name.trim());
    if (!namedGroups.length) throw new Error("name at least one class");
    return namedGroups;
  };
  const list = cloneTemplate("class-rows");
  list.append(...rows.map(({ row }) => row));
  const classCount = groups.size - (groups.size > 1 && groups.has(""));
  return showDialog(`Teach ${formatCount(classCount, "class", "classes")}?`, {
    detail: "Change any name, or clear it to leave those photos out.",
    content: [list],
    submitLabel: "Teach",
    onSubmit,
  });
}

/** Return a map from inferred class names to `images`. The name "" has the images whose class cannot be inferred. */
async function groupByClass(images) {
  const directories = [...new Set(images.map(getDirectory).filter(Boolean))];
  const names = await requestJson("POST", "layout", { json: { folders: directories } });
  const nameByDirectory = new Map([["", ""], ...directories.map((directory, index) => [directory, names[index]])]);
  const groups = new Map([...new Set(nameByDirectory.values())].filter((name) => name !== null).sort().map((name) => [name, []]));
  for (const image of images) groups.get(nameByDirectory.get(getDirectory(image)))?.push(image);
  return new Map([...groups].filter(([, classImages]) => classImages.length));
}

function createClassRow(name, images) {
  const row = cloneTemplate("class-row");
  const field = Object.assign(cloneTemplate("field"), { value: name, placeholder: "Left out", ariaLabel: `Class of ${images[0].path}` });
  row.prepend(field);
  row.querySelector("span").textContent = formatCount(images.length, "photo");
  row.title = images[0].path;
  return { row, field, images };
}
