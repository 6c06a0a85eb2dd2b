// A conversation's sampling settings. They are kept as typed, and an empty one is not sent.

/** @typedef {{ name: string, label: string, min: number, max?: number, isWhole?: boolean }} Field */

/** @type {Field[]} */
export const SAMPLING = [
  { name: "temperature", label: "Temperature", min: 0, max: 2 },
  { name: "max_tokens", label: "Max tokens", min: 1, isWhole: true },
  { name: "top_p", label: "Top P", min: 0, max: 1 },
  { name: "top_k", label: "Top K", min: 0, isWhole: true },
  { name: "min_p", label: "Min P", min: 0, max: 1 },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 10 },
  { name: "presence_penalty", label: "Presence penalty", min: -2, max: 2 },
  { name: "frequency_penalty", label: "Frequency penalty", min: -2, max: 2 },
  { name: "seed", label: "Seed", min: 0, isWhole: true },
];

/**
 * Nothing for an empty field, and otherwise its value or what is wrong with it.
 * @param {Field} field
 * @returns {{ value?: number, fault?: string }}
 */
export function readField({ label, min, max, isWhole }, typed = "") {
  // Many keyboards have a decimal comma, or full-width digits.
  const text = typed.normalize("NFKC").trim().replace(",", ".").replace("−", "-");
  if (!text) return {};
  const value = (isWhole ? /^\d+$/ : /^-?(\d+\.?\d*|\.\d+)$/).test(text) ? Number(text) : NaN;
  if (value >= min && value <= (max ?? Number.MAX_SAFE_INTEGER)) return { value };
  const expected = isWhole
    ? `whole number from ${min}, in digits alone`
    : `number from ${min} to ${max}`;
  return { fault: `${label} must be a ${expected}.` };
}

/** A request's fields. Throws if one is not valid. @param {Record<string, string>} sampling */
export function samplingFields(sampling) {
  const entries = SAMPLING.map((field) => {
    const { value, fault } = readField(field, sampling[field.name]);
    if (fault) throw new Error(`${fault} Change it under Settings.`);
    return [field.name, value];
  });
  return Object.fromEntries(entries);
}
