// Draws an image and its heat map on a canvas.

import { requestBlob } from "./api.js";

/** Return the { image, heat } of one of the API's `picture` fields. */
export async function decodePreview({ jpeg, heat }) {
  const image = new Image();
  image.src = `data:image/jpeg;base64,${jpeg}`;
  await image.decode();
  return { image, heat };
}

export const requestImage = async (...args) => createImageBitmap(await requestBlob(...args));

/** Return a PNG blob of the part of `image` within a box in normalized coordinates. */
export function cropImage(image, [left, top, right, bottom]) {
  const size = { width: Math.ceil((right - left) * image.width), height: Math.ceil((bottom - top) * image.height) };
  const canvas = Object.assign(document.createElement("canvas"), size);
  canvas.getContext("2d").drawImage(image, -Math.floor(left * image.width), -Math.floor(top * image.height));
  return new Promise((resolve) => canvas.toBlob(resolve));
}

/** Resize `canvas` to `image`, with a longer side of at most `maxSize` pixels, and draw `image` and `heat`. */
export function drawPreview(canvas, { image, heat }, maxSize = Infinity) {
  const scale = Math.min(1, maxSize / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((length) => Math.ceil(scale * length));
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  context.drawImage(image, 0, 0, width, height);
  if (heat) context.drawImage(createHeatLayer(heat), 0, 0, width, height); // the canvas interpolates it
}

/** Return a translucent canvas that is bright at high values and dark at low ones, so that it shows on any image. */
function createHeatLayer(heat) {
  const bytes = atob(heat);
  const size = Math.sqrt(bytes.length);
  const pixels = new ImageData(size, size);
  for (let index = 0; index < bytes.length; index++) pixels.data.set(getHeatColor(bytes.charCodeAt(index)), 4 * index);
  const layer = Object.assign(document.createElement("canvas"), { width: size, height: size });
  layer.getContext("2d").putImageData(pixels, 0, 0);
  return layer;
}

/** Return the RGBA color of `level`: from dark blue at 0 to yellow at 255. */
const getHeatColor = (level) => [level, 0.85 * level, 0.3 * (255 - level), 90 - 0.1 * level];

/** Position `target` over a box in normalized coordinates, and return `target`. */
export function positionOverBox(target, [left, top, right, bottom]) {
  target.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  return target;
}
