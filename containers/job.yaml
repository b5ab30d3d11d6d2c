# One task for each pod, under the restricted pod standard. Pod N reads key N of the ConfigMap.
# Its log is the task's JSON events, and then its patch on one line, which gather-patches reads.
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-tasks
data:
  "0": Add type annotations to src/parser.py, and run the tests.
  "1": Find why tests/test_cache.py is flaky, and fix it.
  "2": Replace the deprecated calls that the tests warn about.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: agent-tasks
spec:
  completionMode: Indexed
  completions: 3 # the number of tasks
  parallelism: 3
  backoffLimitPerIndex: 1 # one failing task does not stop the others
  ttlSecondsAfterFinished: 86400
  podFailurePolicy:
    rules:
      - action: FailJob # bad settings, or no sandbox: every task would fail alike
        onExitCodes: { containerName: agent, operator: In, values: [2, 3] }
      - action: FailIndex # a limit was reached: a second try would spend as much again
        onExitCodes: { containerName: agent, operator: In, values: [4] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    metadata:
      labels: { app: agent-tasks }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: agent-tasks }
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: clone
          image: &image registry.example.com/agent-runner:latest
          command: [git, clone, --depth=1, --, $(REPOSITORY), /tasks/workspace/project]
          env:
            - { name: REPOSITORY, value: "https://git.example.com/team/project.git" }
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: workspace, mountPath: /tasks/workspace }
      containers:
        - name: agent
          image: *image
          workingDir: /tasks/workspace/project
          command:
            - bash
            - -ec
            # The task arrives on standard input. One that fails still logs its patch.
            - |
              agent exec --json --sandbox workspace-write --max-steps 200 --timeout 1800 \
                --patch-out /tmp/patch - <"/tasks/prompts/$JOB_COMPLETION_INDEX" || status=$?
              [ ! -e /tmp/patch ] || { printf 'patch: '; gzip </tmp/patch | base64 --wrap=0; echo; }
              exit "${status:-0}"
          env:
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: { name: agent, key: api-key }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 4Gi }
          securityContext: *restricted
          volumeMounts:
            - { name: workspace, mountPath: /tasks/workspace }
            - { name: prompts, mountPath: /tasks/prompts, readOnly: true }
            - { name: home, mountPath: /home/agent }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: workspace, emptyDir: {} }
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: prompts, configMap: { name: agent-tasks } }
