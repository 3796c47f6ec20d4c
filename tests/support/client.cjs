// Calls a gateway with OpenAI's client for Node, and prints what it got as JSON.
const { OpenAI } = require("openai");

const [baseURL, model, embedder] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "unused", maxRetries: 0 });
const user = (content) => [{ role: "user", content }];
const greedy = { model, temperature: 0 };

async function main() {
  const chat = await client.chat.completions
    .stream({ ...greedy, messages: user("Say hello."), max_tokens: 20 })
    .finalContent();
  const response = await client.responses
    .stream({ ...greedy, input: "Say hello.", max_output_tokens: 20 })
    .finalResponse();

  const cities = [];
  const getWeather = {
    name: "get_weather",
    description: "Gives the weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    parse: JSON.parse,
    function: ({ city }) => cities.push(city) && "It is 17 degrees.",
  };
  await client.chat.completions
    .runTools({
      ...greedy,
      messages: user("What is the weather in Oslo?"),
      tools: [{ type: "function", function: getWeather }],
      max_tokens: 40,
    })
    .done();

  const { data } = await client.embeddings.create({ model: embedder, input: "pear" });
  const text = response.output[0].content[0].text;
  return { chat, response: text, cities, embedding: [...data[0].embedding] };
}

main().then((result) => console.log(JSON.stringify(result)));
