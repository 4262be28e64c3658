# With descriptions and a larger encoder. Give them with data.text=FILE.
data: {path: wn18rr}
text: {model: sentence-transformers/all-mpnet-base-v2}
rerank: {effort: 2}
