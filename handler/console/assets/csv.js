// Writes CSV, escaping cells that a spreadsheet would run as formulas, as batch/tables/writers.py does.

// Some spreadsheets also start a formula at the full-width forms of these signs.
const FORMULA_START = /^[\s\x00-\x1f\x85\u200b]*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]/;
const PLAIN_NUMBER = /^ *[+-](\d+([.,]\d+)*|\.\d+)([eE][+-]?\d+)?%? *$/;

/** A leading apostrophe makes a spreadsheet take the cell as text. */
export const defuse = (cell) => (FORMULA_START.test(cell) && !PLAIN_NUMBER.test(cell) ? `'${cell}` : cell);

const quoted = (cell) => `"${defuse(cell ?? "").replaceAll('"', '""')}"`;

/** Starts with a byte order mark, without which Excel reads the file in the system's legacy encoding. */
export const csvBlob = (rows) =>
  new Blob(["\ufeff", ...rows.map((cells) => `${cells.map(quoted).join(",")}\r\n`)], { type: "text/csv" });
