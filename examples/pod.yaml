# Limits alone make the pod Guaranteed, so its CPUs and memory are aligned with its devices.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  schedulerName: numafit
  restartPolicy: Never
  containers:
    - name: trainer
      image: your-training-image
      resources:
        limits:
          cpu: 8
          memory: 16Gi
          nvidia.com/gpu: 1
          rdma/hca: 1
