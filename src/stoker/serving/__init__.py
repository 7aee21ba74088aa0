"""`stoker serve`: OpenAI's API over a saved model. Only this package imports FastAPI and uvicorn."""
