import json
import sys

from sentence_transformers import SentenceTransformer

model, *texts = sys.argv[1:]
print(json.dumps(SentenceTransformer(model, device="cpu").encode(texts).tolist()))
