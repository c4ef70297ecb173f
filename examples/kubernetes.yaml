# Trains on two pods with 4 GPUs each. torchrun starts the workers. Before you apply this file:
# - Set `image` to an image that contains amp-launcher and your recipe.
# - Set `claimName` to a ReadWriteMany volume claim, because both pods write to the run folder.
# - Make sure that other pods cannot reach these two. The rendezvous has no authentication.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      containers:
        - name: train
          image: your-image
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=4
            - --max-restarts=3
            - --rdzv-backend=c10d
            - --rdzv-endpoint=train-0.train:29400
            - --rdzv-id=train
            - -m
            - launcher
            - recipe=gpt
            - amp=bf16
            - run_dir=/runs/gpt
            - resume=auto
            # torchrun kills its workers 30 seconds after a SIGTERM, so the save must end before that.
            - grace_seconds=25
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
        - name: shm
          emptyDir:
            medium: Memory
