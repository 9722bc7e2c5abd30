"""Chats: templates, messages, and the reasoning and tool calls in a reply."""
