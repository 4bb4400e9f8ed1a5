# A config for `numafit queue-controller --config`, which is also what the chart's `queues.config` takes.
# batch/v1 Job is built in. Keep only the kinds that the cluster has.
kinds:
  - apiVersion: kubeflow.org/v2beta1
    kind: MPIJob
    resource: mpijobs
    suspend: spec.runPolicy.suspend
    nameLabel: training.kubeflow.org/job-name
    podSets:
      - {each: spec.mpiReplicaSpecs, template: template, count: [replicas]}
  - apiVersion: kubeflow.org/v1
    kind: PyTorchJob
    resource: pytorchjobs
    suspend: spec.runPolicy.suspend
    nameLabel: training.kubeflow.org/job-name
    podSets:
      - {each: spec.pytorchReplicaSpecs, template: template, count: [replicas]}
  - apiVersion: jobset.x-k8s.io/v1alpha2
    kind: JobSet
    resource: jobsets
    suspend: spec.suspend
    nameLabel: jobset.sigs.k8s.io/jobset-name
    podSets:
      - each: spec.replicatedJobs
        template: template.spec.template
        count: [replicas, template.spec.parallelism]
        completions: template.spec.completions
