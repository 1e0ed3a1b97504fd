"""From messages, tools and formats to a model's prompt tokens and grammar."""
