// An agent of the Vercel AI SDK, with its defaults: node ai_sdk_agent.mjs PROVIDER TASK
import { readFileSync, writeFileSync } from "node:fs";
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, prompt] = process.argv.slice(2);
const models = { responses: openai, chat: openai.chat, anthropic };
const result = streamText({
  model: models[provider]("tide"),
  prompt,
  stopWhen: stepCountIs(5),
  tools: {
    show_file: tool({
      inputSchema: z.object({ path: z.string() }),
      execute: async ({ path }) => readFileSync(path, "utf8"),
    }),
    save_file: tool({
      inputSchema: z.object({ path: z.string(), text: z.string() }),
      execute: async ({ path, text }) => (writeFileSync(path, text), "Saved."),
    }),
  },
  onError: ({ error }) => (console.error(error), process.exit(1)),
});
console.log(await result.text);
