# For the tests with OpenAI's Agents SDK. It cannot share an environment with LangGraph,
# since conda-forge's langsmith, which that needs, allows only versions before 0.1.
channels: [conda-forge]
dependencies:
  - python=3.10
  - openai-agents=0.10.5
  - openai=2.29.0
  - mcp=1.28.1
