// Formats numbers, durations and sizes, and parses the durations and sizes that a user types.

const DURATION_UNITS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 };
const SIZE_UNITS = { TiB: 2 ** 40, GiB: 2 ** 30, MiB: 2 ** 20, KiB: 2 ** 10, B: 1 };

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const number = orDash((value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }));
export const milliseconds = orDash((ms) => `${number(ms)} ms`);

function scaled(units, value) {
  const [unit, size] = Object.entries(units).find(([, size]) => value >= size) ?? Object.entries(units).at(-1);
  return `${number(value / size)} ${unit}`;
}

export const duration = orDash((ms) => scaled(DURATION_UNITS, ms));
export const size = orDash((bytes) => scaled(SIZE_UNITS, bytes));

export function time(ms) {
  return new Date(ms).toJSON()?.replace("T", " ") ?? String(ms);
}

/** Returns -1 if the text is `unlimitedWord`, and `undefined` for an empty field. */
function parse(units, unlimitedWord, text) {
  const typed = text.trim().toLowerCase();
  if (typed === "") return undefined;
  if (typed === unlimitedWord) return -1;
  const [, amount, name] = typed.match(/^(\d+(?:\.\d+)?) *([a-z]+)$/) ?? [];
  const unit = Object.keys(units).find((unit) => unit.toLowerCase() === name);
  if (!unit)
    throw new Error(
      `“${text}” is neither “${unlimitedWord}” nor a number with one of ${Object.keys(units).join(", ")}.`,
    );
  return Math.round(amount * units[unit]);
}

export const parseDuration = (text) => parse(DURATION_UNITS, "forever", text);
export const parseSize = (text) => parse(SIZE_UNITS, "none", text);
