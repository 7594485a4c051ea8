const OpenAI = require("openai");

const client = new OpenAI({ maxRetries: 0 });
const question = "What is the capital of France?";
const greedy = { model: process.argv[2], temperature: 0 };
const request = { ...greedy, messages: [{ role: "user", content: question }] };
const parameters = {
  type: "object",
  properties: { city: { enum: ["Paris", "Rome"] } },
  required: ["city"],
  additionalProperties: false,
};

async function main() {
  const chat = client.chat.completions;
  const deltas = [];
  const built = await chat.stream(request).on("content", (delta) => deltas.push(delta)).finalContent();
  const whole = await chat.create(request);
  const response = await client.responses.stream({ ...greedy, input: question }).finalResponse();
  const called = await chat
    .stream({
      ...request,
      tools: [{ type: "function", function: { name: "visit", parameters, strict: true } }],
      tool_choice: { type: "function", function: { name: "visit" } },
    })
    .finalChatCompletion();
  return {
    deltas,
    built,
    whole: whole.choices[0].message.content,
    response: response.output[0].content[0].text,
    arguments: called.choices[0].message.tool_calls[0].function.parsed_arguments,
  };
}

main().then((seen) => console.log(JSON.stringify(seen)));
