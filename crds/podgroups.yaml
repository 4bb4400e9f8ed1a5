# The PodGroup type that job operators, such as Kubeflow's, write for gang scheduling. A cluster that has it
# already, from scheduler-plugins for instance, can keep its copy. Deleting it deletes every PodGroup.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names:
    kind: PodGroup
    listKind: PodGroupList
    plural: podgroups
    singular: podgroup
    shortNames: [pg, pgs]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: MinMember, type: integer, jsonPath: .spec.minMember}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Succeeded, type: integer, jsonPath: .status.succeeded}
        - {name: Failed, type: integer, jsonPath: .status.failed}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            Pods that are placed together or not at all. A pod of the same namespace joins by giving the
            group's name in its label scheduling.x-k8s.io/pod-group.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            # Nothing is required, since Go clients leave out a zero. Nothing has a default, since operators
            # rewrite a spec that differs from the one they sent.
            spec:
              type: object
              properties:
                minMember:
                  description: No member is bound until this many have a place.
                  type: integer
                  format: int32
                  minimum: 1
                minResources:
                  description: What the whole group needs before it starts, by resource name.
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]+)?$'
                scheduleTimeoutSeconds:
                  description: How long the group may take to be placed. 0 stands for the scheduler's default.
                  type: integer
                  format: int32
                  minimum: 0
            status:
              type: object
              properties:
                # No enum: some releases of scheduler-plugins write other phases too.
                phase:
                  description: Pending, Scheduling, Running, Unknown, Finished or Failed.
                  type: string
                occupiedBy:
                  description: The workload whose pods are in the group.
                  type: string
                running: {description: Members that run., type: integer, format: int32, minimum: 0}
                succeeded: {description: Members that have succeeded., type: integer, format: int32, minimum: 0}
                failed: {description: Members that have failed., type: integer, format: int32, minimum: 0}
                scheduleStartTime:
                  description: When scheduling of the group began.
                  type: string
                  format: date-time
