// Prompt templates such as "Summarise: {text}". A test checks that the rules match batch/tables/recipe.py.

export const BRACE_ADVICE = "For a literal brace, write {{ or }}.";

// What Python counts as white space.
const SPACE = String.raw`\p{White_Space}\x1c-\x1f`;
const EDGES = new RegExp(`^[${SPACE}]+|[${SPACE}]+$`, "gu");
const TOKEN = new RegExp(
  String.raw`(?<json>\{(?=[${SPACE}]*["']))|\{(?<column>[${SPACE}]*[^{}${SPACE}][^{}]*)\}|\{\{|\{[${SPACE}]*\}|[{}]|[^{}]+`,
  "uy",
);

/** "A {x} b" gives `texts` ["A ", " b"] and `columns` ["x"]. There is always one more text than columns. */
export function parseTemplate(template) {
  const [texts, columns] = [[""], []];
  let jsonDepth = 0; // a brace before a quote opens a JSON example, whose own braces need no doubling
  TOKEN.lastIndex = 0;
  for (let match; (match = TOKEN.exec(template));) {
    let [token] = match;
    if (match.groups.column) {
      columns.push(match.groups.column.replace(EDGES, ""));
      texts.push("");
      continue;
    }
    if (match.groups.json) jsonDepth++;
    else if (token === "}" && jsonDepth) jsonDepth--;
    else if (token === "}" && template[TOKEN.lastIndex] === "}") TOKEN.lastIndex++;
    else if (token === "{{") token = "{";
    else if (token === "{" || token === "}" || (token.startsWith("{") && !jsonDepth)) {
      const position = [...template.slice(0, match.index)].length + 1;
      throw new Error(`The template has a stray ${token} at character ${position}. ${BRACE_ADVICE}`);
    }
    texts[texts.length - 1] += token;
  }
  if (!columns.length)
    throw new Error("The template names no column, so every row would be the same. Add a {column}.");
  return { texts, columns };
}

export const fillTemplate = ({ texts }, values) =>
  texts.map((text, index) => text + (values[index] ?? "")).join("");
