// Matches and displays columns. A row's fields are a Map, so that any name is safe and order is kept.

/** Normalises a name, so that matching ignores case, spacing and Unicode form. */
export const columnKey = (name) =>
  name.normalize("NFKC").toUpperCase().toLowerCase().trim().split(/\s+/).join(" ");

export function findColumn(fields, name) {
  if (fields.has(name)) return name;
  const key = columnKey(name);
  return [...fields.keys()].find((column) => columnKey(column) === key);
}

export const cellOf = (fields, name) => fields.get(findColumn(fields, name));

/** Text stays as it is, a missing value is empty, and anything else is written as JSON. */
export const cellText = (value) =>
  typeof value === "string" ? value : value == null ? "" : JSON.stringify(value);

export const listNames = (names) =>
  [...names]
    .slice(0, 30)
    .map((name) => `"${name.slice(0, 60)}"`)
    .join(", ");
