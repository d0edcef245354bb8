// DOM and formatting helpers. Class names are user input, so they reach the page only through textContent.

export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (name) => getElement(`${name}-template`).content.firstElementChild.cloneNode(true);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const waitForEvent = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));
export const formatCount = (count, singular, plural = `${singular}s`) => `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

export const joinSentences = (...sentences) => sentences.filter(Boolean).join(" ");

/** The gallery stores background images as the class with an empty name. */
export const BACKGROUND = "";
export const quoteName = (name) => (name === BACKGROUND ? "the empty view" : `“${name}”`);

/** Show `text` in `target`, or hide `target` if `text` is falsy. Return `target`. */
export const setText = (target, text) => Object.assign(target, { hidden: !text, textContent: text || "" });

/** Wrap the click `handler`, so that it ignores the second click of a double click, and any call while it runs. */
export function ignoreRepeatedClicks(handler) {
  let isRunning = false;
  return async (event) => {
    if (isRunning || event?.detail > 1) return;
    isRunning = true;
    try {
      await handler();
    } finally {
      isRunning = false;
    }
  };
}

/** Call `step` forever. A hidden tab pauses the loop, so that the server runs no inference for it. */
export async function repeatWhileVisible(step) {
  for (;;) await (document.hidden ? waitForEvent(document, "visibilitychange") : step());
}
