# A nightly build on Kubernetes, in one pod. Not run on a cluster.
# deploy/build_image.py makes the image. The secret holds the AWS_* variables.
# If a version was held back for a loss that you meant, run the build once with --accept-changes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: genobeam
spec:
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6  # a retry resumes; the waits between them outlast a killed pod's lease
      podFailurePolicy:
        rules:
          - action: FailJob  # bad input, or a version that is held back, does not mend itself
            onExitCodes: {containerName: build, operator: In, values: [2]}
      template:
        spec:
          restartPolicy: Never
          initContainers:  # the build, which must succeed before anything is deleted
            - name: build
              image: IMAGE
              command: [genobeam]
              args:
                - build
                - s3://BUCKET/inputs/job.yaml
                - --out=s3://BUCKET/datasets/{date}-{fingerprint}
                - --scratch=s3://BUCKET/scratch  # so that only new windows and tracks are binned
                - --lease-seconds=120
                - --json
              envFrom:
                - secretRef: {name: genobeam-storage}
              resources:
                limits: {cpu: "8", memory: 16Gi, ephemeral-storage: 50Gi}
          containers:
            - name: prune
              image: IMAGE
              command: [genobeam]
              args: [versions, "s3://BUCKET/datasets", --keep=7, --json]
              envFrom:
                - secretRef: {name: genobeam-storage}
