"""The text that frames a question. A fine-tuned checkpoint stores its own, so that inference frames it the same."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    question: str = "Question: {question}\nAnswer:"
    question_with_context: str = "Context: {context}\nQuestion: {question}\nAnswer:"
    answer_prefix: str = " "

    def prompt(self, question: str, context: str = "", system: str = "") -> str:
        values = {"question": question, "context": context}
        frame = self.question_with_context if context else self.question
        return f"System: {system}\n" * bool(system) + re.sub(
            r"\{(question|context)\}", lambda match: values[match[1]], frame
        )
