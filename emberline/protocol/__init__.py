"""The API's wire formats: request types, reply types and errors."""
