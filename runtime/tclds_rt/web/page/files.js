// Collects files from a drop or a file chooser. An "upload" is a { path, file } record.

import { formatCount, getElement } from "./common.js";
import { withErrorMessage } from "./messages.js";
import { server } from "./server.js";

export const createUpload = (file) => ({ path: file.name, file });
export const getDirectory = ({ path }) => path.split("/").slice(0, -1).join("/");

/** Open the file chooser, and pass the selected uploads to `onChoose`. */
export function chooseFiles(multiple, onChoose) {
  const accept = ["image/*", ...(server.status?.image_suffixes ?? [])].join();
  const chooser = Object.assign(getElement("chooser"), { multiple, accept, value: "" });
  chooser.onchange = () => chooser.files.length && onChoose([...chooser.files].map(createUpload));
  chooser.click();
}

/** Handle file drops. `findZone` returns the drop zone of an event's target, and `onDrop` receives it and the uploads. */
export function acceptDrops(findZone, onDrop) {
  const highlightZone = (zone) => {
    document.querySelector(".dropping")?.classList.remove("dropping");
    zone?.classList.add("dropping");
  };
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragleave = () => highlightZone(null);
  document.ondragover = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlightZone(findZone(event.target));
  };
  document.ondrop = withErrorMessage("Those files cannot be read", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlightZone(null);
    // The browser clears `dataTransfer.items` at the first await.
    const pendingUploads = [...event.dataTransfer.items].filter((item) => item.kind === "file").map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? readDirectory(entry) : createUpload(item.getAsFile());
    });
    onDrop(findZone(event.target), (await Promise.all(pendingUploads)).flat());
  });
}

async function readDirectory(directory) {
  const reader = directory.createReader();
  const uploads = [];
  for (;;) {
    const entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject)); // at most 100 per call
    if (!entries.length) return uploads;
    for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
      if (entry.isDirectory) uploads.push(...(await readDirectory(entry)));
      else uploads.push({ path: entry.fullPath.slice(1), file: await new Promise((resolve, reject) => entry.file(resolve, reject)) });
    }
  }
}

/** Return `uploads` without a directory's other files. The server skips them too, but a video could exceed the size limit. */
export function filterImages(uploads) {
  if (!server.status) throw new Error(server.error ?? "the page is still connecting: try again");
  const suffixes = server.status.image_suffixes;
  const images = uploads.filter(({ path }) => !path.includes("/") || suffixes.some((suffix) => path.toLowerCase().endsWith(suffix)));
  if (!images.length) throw new Error("the folder holds no images");
  return images;
}

/** Return the form for `uploads`. The limits are checked here too, since a browser may ignore a response during an upload. */
export function createFormData(uploads) {
  const { max_upload_bytes, max_upload_files } = server.status;
  const totalBytes = uploads.reduce((sum, { file }) => sum + file.size, 0);
  if (totalBytes > max_upload_bytes || uploads.length > max_upload_files) {
    const size = `${Math.ceil(totalBytes / 1e6)} MB in ${formatCount(uploads.length, "file")}`;
    const limit = `${max_upload_bytes / 1e6} MB and ${formatCount(max_upload_files, "file")}`;
    throw new Error(`${size} is over the limit of ${limit} at a time: send fewer`);
  }
  const form = new FormData();
  for (const { path, file } of uploads) form.append("photos", file, path);
  return form;
}
