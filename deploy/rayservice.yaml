# For KubeRay 1.6 or later. Push an image built from deploy/Dockerfile with DEVICE=gpu, name it in
# both pods, and make a secret named corral that holds CORRAL_API_KEY.
# Clients use corral-head-svc:8000, which KubeRay moves to a new head only once its models run.
# serveConfigV2 is what `corral up --dry-run` prints for:
#   gateway: {host: 0.0.0.0, api_key: "env:CORRAL_API_KEY"}
#   models:
#     - {model: ibm-granite/granite-4.0-350m, engine: vllm, cpus: 2, gpus: 1}
apiVersion: ray.io/v1
kind: RayService
metadata: {name: corral}
spec:
  serveConfigV2: |
    proxy_location: Disabled
    applications:
    - name: corral-controller
      route_prefix: null
      import_path: corral.deploy.replicas:build
      args:
        role: controller
        env: {}
      deployments:
      - name: Replica
        graceful_shutdown_wait_loop_s: 0.1
        graceful_shutdown_timeout_s: 45
        health_check_period_s: 2
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
          resources: {'node:__internal_head__': 0.001}
        user_config:
          names: [ibm-granite/granite-4.0-350m]
          policy: '{}'
          declared: []
    - name: corral-gateway
      route_prefix: null
      import_path: corral.deploy.replicas:build
      args:
        role: gateway
        port: 8000
        flags: [--host=0.0.0.0]
        env: {CORRAL_API_KEY: 'env:CORRAL_API_KEY'}
      deployments:
      - name: Replica
        graceful_shutdown_wait_loop_s: 0.1
        graceful_shutdown_timeout_s: 45
        health_check_period_s: 2
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
          resources: {'node:__internal_head__': 0.001}
    - name: corral-model-ibm-granite-granite-4-0-350m-f50717
      route_prefix: null
      import_path: corral.deploy.replicas:build
      args:
        role: worker
        name: ibm-granite/granite-4.0-350m
        flags: [--engine=vllm, --threads=2, --name=ibm-granite/granite-4.0-350m, --, ibm-granite/granite-4.0-350m]
      deployments:
      - name: Replica
        graceful_shutdown_wait_loop_s: 0.1
        graceful_shutdown_timeout_s: 45
        health_check_period_s: 2
        ray_actor_options: {num_cpus: 2.0, num_gpus: 1.0}
        max_surge_percent: 100
        num_replicas: 1
  rayClusterConfig:
    # Ray does not start without a token. KubeRay makes one if it is given both of these.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # A changed model starts beside the old one. Only the autoscaler adds the pod for it.
    enableInTreeAutoscaling: true
    headGroupSpec:
      # NVIDIA's runtime can show all of a node's GPUs to a pod that asks for none.
      rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: corral:latest
              # No readiness probe on the gateway: KubeRay starts it only after the head is ready.
              envFrom: [{secretRef: {name: corral}}]
              resources:
                limits: {cpu: "2", memory: 6Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: corral:latest
                env:
                  - name: HF_TOKEN
                    valueFrom: {secretKeyRef: {name: corral, key: HF_TOKEN, optional: true}}
                # KubeRay's own probe asks Serve's proxy, which Corral turns off.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
