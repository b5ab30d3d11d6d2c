# Reviews each merge request. Set OPENAI_API_KEY as a masked CI/CD variable.
# The job needs no privileged runner: in a default container the `landlock` backend confines commands.
review:
  image: registry.example.com/agent-runner:latest
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  timeout: 20 minutes
  script:
    # The title is data: printf passes it on standard input, and the shell never reads it as code.
    - >-
      printf 'Review the changes since commit %s. Their title is: %s\n'
      "$CI_MERGE_REQUEST_DIFF_BASE_SHA" "$CI_MERGE_REQUEST_TITLE" |
      agent exec --max-steps 50 -o review.md -
  artifacts:
    paths: [review.md]
