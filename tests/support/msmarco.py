"""The logits that transformers gives with a real cross-encoder.

They are recorded so that the tests need no torch. To print them again, run this file with a Python
that has torch and transformers.
"""

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "  Ünïcödé, 中文, emoji 🙂 and\ta [SEP] token\n",
    "",
    "About nine million people live in London.",
    # Past the model's 512 tokens.
    " ".join(f"District {number} of Berlin has {number * 7919} people." for number in range(90)),
]
#: With the last document, both texts are cut. With the others, only this one is.
LONG_QUERY = "Which district of Berlin has the most people? " * 60
LOGITS = {
    QUERY: [-4.32008, 8.60714, -11.25372, -9.26241, -2.06584, 5.09703],
    LONG_QUERY: [3.10119, 3.4061, 2.83523, 2.89324, 2.93987, 8.45247],
}

if __name__ == "__main__":
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).requires_grad_(False)
    for query in LOGITS:
        pairs = [
            tokenizer([query], [text], truncation=True, return_tensors="pt") for text in DOCUMENTS
        ]
        print([round(model(**pair).logits.item(), 5) for pair in pairs])
