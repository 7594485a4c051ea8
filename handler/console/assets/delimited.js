// Reads CSV and TSV whose first row is the header. Ambiguous input is refused, with its line number.

import { columnKey, listNames } from "./columns.js";

const DELIMITERS = new Map([
  [",", "commas"],
  [";", "semicolons"],
  ["\t", "tabs"],
  ["|", "bars"],
]);
const ONE_COLUMN = "\0"; // text never holds a NUL, so this leaves every line whole
const SEP_LINE = /^"?sep=([^"\n])"?[,;\t]*(?=\n)/i;
const SAMPLE_RECORDS = 50;
const NUMBER = /^[^\p{L}\d_]*\d[^\p{L}_]*$/u;
const TOTAL = /^((grand |sub-? ?)?totals?|sum|average|summe|gesamt|totale?|totaal)\W*$/i;

const filled = (cells) => cells.map((cell) => cell.trim()).filter(Boolean);
const isSpacedOut = ({ cells }) => cells.slice(1).every((cell) => cell.startsWith(" "));

/** Gives rows of `{line, fields}`, and the name of the delimiter. */
export function readDelimited(whole, isTabbed) {
  const text = whole.replace(SEP_LINE, "");
  const delimiter = SEP_LINE.exec(whole)?.[1] ?? findDelimiter(text, isTabbed);
  const start = sample(text, delimiter);
  // In a table typed as `a, b`, the space is no part of a cell.
  const isSpaced =
    start.length > 0 &&
    isSpacedOut(start[0]) &&
    start.every(({ cells }) => cells.slice(1).some((cell) => cell[0] === " "));
  const [header, ...records] = readRecords(text, delimiter, isSpaced);
  return { rows: records.length ? nameCells(header, records) : [], delimiter: DELIMITERS.get(delimiter) };
}

function findDelimiter(text, isTabbed) {
  const tried = [...DELIMITERS.keys()].map((delimiter) => ({ delimiter, records: sample(text, delimiter) }));
  const width = ({ records }) => records[0]?.cells.length ?? 0;
  const splitting = tried.filter((each) => width(each) > 1).sort((a, b) => width(b) - width(a));
  if (isTabbed && splitting.some(({ delimiter }) => delimiter === "\t")) return "\t";
  const mostRead = Math.max(...splitting.map(({ records }) => records.length));
  const fitting = splitting.filter(({ records }) => records.length === mostRead && areAlike(records));
  if (fitting.length > 1) {
    const names = fitting.map(({ delimiter }) => DELIMITERS.get(delimiter)).join(" or ");
    throw new Error(`The columns could be split by ${names}. Add a first line such as sep=; to say which.`);
  }
  if (splitting.length) return (fitting[0] ?? splitting[0]).delimiter;
  if (tried.some(({ records }) => hasTitle(records))) {
    throw new Error(
      "The first line could be a header or a title. If it is a title, remove it. If the file has one column, put each cell in quotes.",
    );
  }
  return ONE_COLUMN;
}

const areAlike = (records) => records.every(({ cells }) => cells.length === records[0].cells.length);

/** Whether the records look like a table below a title, rather than sentences that contain commas. */
function hasTitle(records) {
  const table = records.slice(
    Math.max(
      0,
      records.findIndex(({ cells }) => cells.length > 1),
    ),
  );
  if (table.length < 2 || table[0].cells.length < 2) return false;
  const couldBeName = (cell) => cell.split(/\s+/).length <= 3 && !/[.?!]$/.test(cell);
  return filled(table[0].cells).every(couldBeName) && (areAlike(table) || !isSpacedOut(table[0]));
}

function sample(text, delimiter) {
  const records = [];
  try {
    for (const record of readRecords(text, delimiter, false))
      if (records.push(record) === SAMPLE_RECORDS) break;
  } catch {
    // If this delimiter is chosen, reading the whole file reports the fault.
  }
  return records;
}

/** Leaves out empty rows. A lone `""` is kept: it is how a one-column table writes an empty cell. */
function* readRecords(text, delimiter, isSpaced) {
  const endsCell = (at) => at >= text.length || text[at] === delimiter || text[at] === "\n";
  for (let at = 0, line = 1; at < text.length; line++) {
    const record = { line, cells: [] };
    const isQuoted = text[at] === '"';
    do {
      while (isSpaced && record.cells.length && text[at] === " ") at++;
      const start = at;
      if (text[at] === '"') {
        at = closingQuote(text, at) + 1;
        if (!at || !endsCell(at))
          throw badQuotes(line, at ? "is closed in the middle of a cell" : "is never closed");
        const cell = text.slice(start + 1, at - 1).replaceAll('""', '"');
        line += cell.split("\n").length - 1;
        record.cells.push(cell);
      } else {
        while (!endsCell(at)) at++;
        record.cells.push(text.slice(start, at));
      }
    } while (text[at++] === delimiter);
    if (filled(record.cells).length || (delimiter === ONE_COLUMN && isQuoted)) yield record;
  }
}

function closingQuote(text, opening) {
  let at = text.indexOf('"', opening + 1);
  while (at >= 0 && text[at + 1] === '"') at = text.indexOf('"', at + 2);
  return at;
}

const badQuotes = (line, what) =>
  new Error(
    `A quote opened on line ${line} ${what}. Put the whole cell in quotes, and write each quote inside it as "".`,
  );

function nameCells(header, all) {
  // Concatenated files repeat their header.
  const repeatsHeader = ({ cells }) =>
    cells.length > 1 &&
    cells.length === header.cells.length &&
    cells.every((cell, at) => cell === header.cells[at]);
  const records = all.filter((record) => !repeatsHeader(record));
  const ragged = records.find(({ cells }) => cells.length !== header.cells.length);
  if (ragged) {
    throw new Error(
      `Line ${ragged.line} has ${ragged.cells.length} cell(s) for the ${header.cells.length} columns named on line ${header.line}. ` +
        "Quote any cell that holds the delimiter or a line break, and remove any title or footer.",
    );
  }
  const columns = nameColumns(header, records);
  if (columns.length > 1 && records.length > 1) refuseMargins(records);
  return records.map(({ line, cells }) => ({
    line,
    fields: new Map(columns.map(([name, at]) => [name, cells[at]])),
  }));
}

/** Returns [name, position] pairs. Only the first column may have data but no name, as pandas' index does. */
function nameColumns(header, records) {
  const columns = new Map();
  for (const [at, cell] of header.cells.entries()) {
    if (!cell.trim() && !records.some(({ cells }) => cells[at].trim())) continue;
    if (!cell.trim() && at)
      throw new Error(
        `Column ${at + 1} has no name on line ${header.line}. Name it, or remove any title above the header.`,
      );
    const name = cell.trim() || "column 1";
    if (columns.has(columnKey(name)))
      throw new Error(
        `The header on line ${header.line} has two columns named ${listNames([name])}. Rename one.`,
      );
    columns.set(columnKey(name), [name, at]);
  }
  return [...columns.values()];
}

/** Refuses a row of units below the header, or a row of totals at the end, since neither is data. */
function refuseMargins(records) {
  const isNumber = (cell) => NUMBER.test(cell);
  const holdsNumbers = (at) => {
    const below = filled(records.slice(1, SAMPLE_RECORDS).map(({ cells }) => cells[at]));
    return below.length > 1 && below.every(isNumber);
  };
  const notData = ({ line }, what) =>
    new Error(`Line ${line} looks like a row of ${what}. Remove it or, if it is data, move it.`);
  if (records[0].cells.every((cell, at) => !cell.trim() || (!isNumber(cell) && holdsNumbers(at))))
    throw notData(records[0], "units");
  const [label, ...figures] = filled(records.at(-1).cells);
  if (TOTAL.test(label) && figures.every(isNumber)) throw notData(records.at(-1), "totals");
}
