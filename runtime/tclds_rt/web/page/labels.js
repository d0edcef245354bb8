// Positions the labels of detections. A rectangle is [left, top, right, bottom] in CSS pixels of the frame.

const FONT = "12px system-ui, sans-serif";
const HEIGHT_PIXELS = 16;
const PADDING_PIXELS = 8;
const LABEL_OVERLAP_WEIGHT = 10; // a covered label is unreadable, whereas a covered corner of an object is tolerable
const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });

/**
 * Return a { text, style } for each of `items`, in a frame of `width` by `height` pixels.
 *
 * An item has a normalized `box`, and `texts` from longest to shortest. All items first get their shortest text. Each
 * is then lengthened as far as it covers no box and no other label.
 */
export function layOutLabels(items, width, height) {
  const boxes = items.map(({ box }) => box.map((edge, index) => edge * (index % 2 ? height : width)));
  const labels = items.map(() => null);
  const findBestPosition = (index, text) => {
    const others = labels.filter((label, otherIndex) => label && otherIndex !== index).map(({ rectangle }) => rectangle);
    return listPositions(boxes[index], text, width, height)
      .map((rectangle) => ({ text, rectangle, cost: sumOverlaps(rectangle, boxes) + LABEL_OVERLAP_WEIGHT * sumOverlaps(rectangle, others) }))
      .reduce((best, label) => (label.cost < best.cost ? label : best), { cost: Infinity });
  };
  items.forEach(({ texts }, index) => (labels[index] = findBestPosition(index, texts.at(-1))));
  items.forEach(({ texts }, index) => {
    labels[index] = texts.map((text) => findBestPosition(index, text)).find(({ cost }) => cost < 1) ?? labels[index];
  });
  return labels.map(({ text, rectangle: [left, top, right] = [] }) => ({
    text,
    style: { left: `${left}px`, top: `${top}px`, width: `${right - left}px`, font: FONT, lineHeight: `${HEIGHT_PIXELS}px` },
  }));
}

/** Return the rectangles for `text` that touch a box and lie within the frame, in order of preference. */
function listPositions([left, top, right, bottom], text, frameWidth, frameHeight) {
  const width = Math.ceil(textContext.measureText(text).width) + PADDING_PIXELS;
  if (width > frameWidth) return [];
  const above = top - HEIGHT_PIXELS;
  const corners = [[left, above], [right - width, above], [left, bottom], [right - width, bottom], [right, top], [left - width, top], [left, top]];
  return corners.map(([preferredX, preferredY]) => {
    const x = Math.max(0, Math.min(preferredX, frameWidth - width));
    const y = Math.max(0, Math.min(preferredY, frameHeight - HEIGHT_PIXELS));
    return [x, y, x + width, y + HEIGHT_PIXELS];
  });
}

function sumOverlaps([left, top, right, bottom], rectangles) {
  const getArea = (other) => Math.max(0, Math.min(right, other[2]) - Math.max(left, other[0])) * Math.max(0, Math.min(bottom, other[3]) - Math.max(top, other[1]));
  return rectangles.reduce((sum, other) => sum + getArea(other), 0);
}
