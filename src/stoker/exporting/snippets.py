"""The program in a model card: the shortest that uses the model as it was trained."""

from pathlib import Path

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.tokenizer import Tokenizer
from stoker.generation.context_settings import ContextSettings
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.models.vision.classifier import is_own_classifier
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import CONFIG

_LANGUAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".", split_special_tokens=False)
model = AutoModelForCausalLM.from_pretrained(".")
{inputs}
output = model.generate(**inputs, max_new_tokens={new_tokens})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""

_CHAT_INPUTS = """\
messages = {messages!r}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""

_CLASSIFIER = """\
{imports}

image = Image.new("RGB", (256, 256), "green")  # Or: Image.open("photo.jpg")
pixels = AutoImageProcessor.from_pretrained(".")(image, return_tensors="pt")["pixel_values"]
logits = {logits}
classes = json.loads(Path("config.json").read_bytes())["id2label"]
for index, probability in enumerate(logits[0].{activation}.tolist()):
    print(classes[str(index)], round(probability, 4))"""

_IMPORTS = "import json\nfrom pathlib import Path\n\nfrom PIL import Image\n"
_NEW_TOKENS = 40


def use_section(snippet: str) -> list[str]:
    return ["## Use", "Run this in the model's folder.", f"```python\n{snippet}\n```"]


def classifier_snippet(folder: Path) -> str:
    if is_own_classifier(folder):
        imports = "from stoker import load_model\nfrom transformers import AutoImageProcessor"
        logits = 'load_model(".")(pixels)'
    else:
        imports = "from transformers import AutoImageProcessor, AutoModelForImageClassification"
        logits = 'AutoModelForImageClassification.from_pretrained(".")(pixels).logits'
    is_multi_label = read_json(folder / CONFIG).get("problem_type") == "multi_label_classification"
    activation = "sigmoid()" if is_multi_label else "softmax(0)"
    return _CLASSIFIER.format(imports=_IMPORTS + imports, logits=logits, activation=activation)


def language_model_snippet(folder: Path) -> str:
    tokenizer = Tokenizer.load(folder)
    keywords = PromptFormat.load(folder)
    if keywords:
        words = ["river", "morning"] if keywords.space else ["山", "水"]
        opening = "".join(tokenizer.tokens[index] for index in keywords.opening_ids(tokenizer))
        prompt = opening + keywords.keyword_text(words) + keywords.space + keywords.closer
        inputs = f'inputs = tokenizer({prompt!r}, add_special_tokens=False, return_tensors="pt")'
    elif tokenizer.config.get("chat_template"):
        system = ChatFormat.load(folder).system
        messages = [{"role": "system", "content": system}] if system else []
        inputs = _CHAT_INPUTS.format(messages=[*messages, {"role": "user", "content": "Hello!"}])
        prompt = ""
    else:
        prompt = tokenizer.tokens[tokenizer.end_id] if tokenizer.unknown_characters("The") else "The"
        unframed = (
            ""
            if ContextSettings.load(folder).start_token or not tokenizer.opening_ids
            else "add_special_tokens=False, "
        )
        inputs = f'inputs = tokenizer({prompt!r}, {unframed}return_tensors="pt")'
    # Learned positions end with the context.
    room = read_json(folder / CONFIG).get("n_positions", _NEW_TOKENS * 10) - len(tokenizer.encode_quietly([prompt])[0])
    return _LANGUAGE.format(inputs=inputs, new_tokens=max(1, min(_NEW_TOKENS, room)))
