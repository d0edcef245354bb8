# Every parameter, at its default. docs/ros2.md describes them.
/**:
  ros__parameters:
    # Read only at startup
    gallery: ""
    model: ""
    backend: auto
    device: 0
    precision: auto
    threads: 0
    build_engines: true
    reliable: auto
    allow_remove: false
    job: classify
    line: ""
    # May be changed while the node runs
    threshold: auto
    roi: [0.0, 0.0, 1.0, 1.0]
    smooth: true
    enroll_seconds: 3.0
    enroll_photos: 6
