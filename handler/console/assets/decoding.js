// Decodes a file as UTF-8, UTF-16 or Windows-1252. A file whose encoding is uncertain is refused.

const SAVE_AS_UTF8 = "Save the file as UTF-8.";
const COMMON_IN_UTF8 = /[\xa0-\xff\u2010-\u2027€\ufeff\u{1f300}-\u{1faff}]/u;
// Nearly any bytes decode as Windows-1252, so other code pages are detected by the garbled text they give:
// unused bytes, words in another script, and accents from a Mac, DOS or Central Europe.
const NOT_WESTERN =
  /[\x80-\x9f]|[À-ÿ]{4}|([^\x00-\x7f\xa0])(?!\1)[^\x00-\x7f\xa0]{4}|[a-z][ŽŠŸ\u201aƒ\u02c6]|[a-z][„‡³¹¿][a-z]/;

/** Returns the encoding and the text, with every line ending changed to a line feed. */
export function decode(bytes) {
  const encoding = wideEncoding(bytes) ?? (strictly("utf-8", bytes) === null ? "Windows-1252" : "UTF-8");
  const text = encoding === "Windows-1252" ? legacyText(bytes) : strictly(encoding, bytes);
  if (text === null)
    throw new Error(`The file starts as ${encoding} but is cut short or changes encoding. ${SAVE_AS_UTF8}`);
  if (text.includes("\0")) throw new Error(`The file is not text, or mixes encodings. ${SAVE_AS_UTF8}`);
  // Concatenated files have a BOM in the middle, and DOS programs end a file with Ctrl-Z.
  return { encoding, text: text.replace(/\r\n?/g, "\n").replace(/(^|\n)[\ufeff\x1a]+/g, "$1") };
}

function strictly(encoding, bytes) {
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

function wideEncoding(bytes) {
  if (bytes[0] === 0xff && bytes[1] === 0xfe) return "UTF-16LE";
  if (bytes[0] === 0xfe && bytes[1] === 0xff) return "UTF-16BE";
  // Without a BOM, UTF-16 is detected by the zero byte in each ASCII character.
  const head = bytes.subarray(0, 4096);
  const [even, odd] = [0, 1].map((side) => head.filter((byte, index) => !byte && index % 2 === side).length);
  if (Math.max(even, odd) <= Math.max(head.length / 16, 4 * Math.min(even, odd))) return null;
  return even > odd ? "UTF-16BE" : "UTF-16LE";
}

function legacyText(bytes) {
  const asUtf8 = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  const isUtf8 = (line) => /[^\x00-\x7f]/.test(line) && !line.includes("\ufffd");
  if (COMMON_IN_UTF8.test(asUtf8) || asUtf8.split(/[\r\n]/).some(isUtf8)) {
    throw new Error(`The file mixes UTF-8 with another encoding. ${SAVE_AS_UTF8}`);
  }
  const text = new TextDecoder("windows-1252").decode(bytes);
  if (NOT_WESTERN.test(text))
    throw new Error(`The file's encoding is not UTF-8, UTF-16 or Windows-1252. ${SAVE_AS_UTF8}`);
  return text;
}
