# What the checks and the LangGraph tests need. The package itself needs only Python.
channels: [conda-forge]
dependencies:
  - python=3.10
  - pip=26.2.1
  - ruff=0.16.9
  - mypy=1.20.0
  - langgraph=1.1.3
  - langgraph-prebuilt=1.0.8
  - langchain-core=1.2.20
