// Figures as people read and type them.

const SPANS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 };
const SIZES = { TiB: 2 ** 40, GiB: 2 ** 30, MiB: 2 ** 20, KiB: 2 ** 10, B: 1 };

const known = (write) => (value) => (value === null || value === undefined ? "–" : write(value));

export const number = known((value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }));
export const milliseconds = known((ms) => `${number(ms)} ms`);

function scaled(units, value) {
  const [unit, size] = Object.entries(units).find(([, size]) => value >= size) ?? Object.entries(units).at(-1);
  return `${number(value / size)} ${unit}`;
}

export const span = known((ms) => scaled(SPANS, ms));
export const size = known((bytes) => scaled(SIZES, bytes));

export function time(ms) {
  return new Date(ms).toJSON()?.replace("T", " ") ?? String(ms);
}

/** Gives -1 for `none`, and nothing for an empty field. */
function read(units, none, text) {
  const typed = text.trim().toLowerCase();
  if (typed === "") return undefined;
  if (typed === none) return -1;
  const [, amount, name] = typed.match(/^(\d+(?:\.\d+)?) *([a-z]+)$/) ?? [];
  const unit = Object.keys(units).find((unit) => unit.toLowerCase() === name);
  if (!unit)
    throw new Error(`“${text}” is neither “${none}” nor a number with one of ${Object.keys(units).join(", ")}.`);
  return Math.round(amount * units[unit]);
}

export const readSpan = (text) => read(SPANS, "forever", text);
export const readSize = (text) => read(SIZES, "none", text);
