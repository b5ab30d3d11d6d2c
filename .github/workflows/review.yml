# Runs this repository's own Action by hand. It is also the example that actionlint checks action.yml against.
name: Review

on:
  workflow_dispatch:
    inputs:
      prompt:
        description: What to look at
        default: Review the last commit.

permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: agent
        uses: ./
        with:
          prompt: ${{ inputs.prompt }}
          api-key: ${{ secrets.OPENAI_API_KEY }}
          max-steps: 50
      - env:
          ANSWER: ${{ steps.agent.outputs.answer }}
        run: printf '%s\n' "$ANSWER" >>"$GITHUB_STEP_SUMMARY"
