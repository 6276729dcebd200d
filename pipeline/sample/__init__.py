"""The bundled sample. A language model wrote it: a small wiki about an invented island, and questions on it."""

from pathlib import Path

LABEL = "bundled sample"
CORPUS = Path(__file__).with_name("wiki.xml")
QA = Path(__file__).with_name("questions.csv")
