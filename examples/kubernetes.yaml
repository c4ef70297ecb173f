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
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Without this, torchrun publishes the workers' address only once, and a new pod never learns it.
            - {name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE, value: "1"}
          command:
            - sh
            - -c
            - |
              # Pod 0 hosts the rendezvous. It uses its address, because its DNS name may not exist yet.
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then host=$POD_IP is_host=1; else host=train-0.train is_host=0; fi
              # torchrun kills its workers 30 seconds after a SIGTERM, so the save must end before that.
              exec torchrun --nnodes=2 --nproc-per-node=4 --max-restarts=3 --local-addr="$POD_IP" \
                --rdzv-backend=c10d --rdzv-id=train --rdzv-endpoint="$host:29400" --rdzv-conf="is_host=$is_host" \
                -m launcher resume=auto grace_seconds=25 "$@"
            - train  # sh takes this word as $0, and `args` as "$@".
          args: [recipe=gpt, amp=bf16, run_dir=/runs/gpt]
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
