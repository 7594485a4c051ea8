"""Between text and tokens: prompts on the way in, whole characters and stop strings on the way out."""
