def answer(prompts):
    known = {"sky": "blue", "grass": "green", "blood": "red"}
    return [next((known[w] for w in it.split() if w in known), "white") for it in prompts]
