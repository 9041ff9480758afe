from datasets import load_dataset
from trl import SFTConfig, SFTTrainer
from unsloth import FastVisionModel
from unsloth.trainer import UnslothVisionDataCollator

model, processor = FastVisionModel.from_pretrained("Qwen/Qwen3-VL-4B-Instruct", load_in_4bit=True)
model = FastVisionModel.get_peft_model(model, finetune_vision_layers=True, r=8, lora_alpha=8)
scans = load_dataset("someone/receipts", split="train")


def as_chat(row):
    question = [{"type": "text", "text": "Read it."}, {"type": "image", "image": row["image"]}]
    answer = [{"type": "text", "text": row["text"]}]
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


chats = [as_chat(row) for row in scans]
arguments = SFTConfig(
    max_steps=30,
    remove_unused_columns=False,
    dataset_text_field="",
    dataset_kwargs={"skip_prepare_dataset": True},
)
SFTTrainer(
    model=model,
    processing_class=processor,
    data_collator=UnslothVisionDataCollator(model, processor),
    train_dataset=chats,
    args=arguments,
).train()
