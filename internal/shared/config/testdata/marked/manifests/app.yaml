apiVersion: v1
kind: Secret
metadata: {name: app}
stringData:
  anything: MARKED-manifest
data:
  other: TUFSS0VELWVuY29kZWQ=
---
apiVersion: v1
kind: Pod
metadata: {name: home-assistant-0}
spec:
  containers:
    - name: main
      env:
        - name: DB_PASSWORD
          value: MARKED-variable
