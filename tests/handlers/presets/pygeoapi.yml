server:
  bind: { host: 127.0.0.1, port: "${PORT}" }
  url: http://127.0.0.1:${PORT}
  mimetype: application/json; charset=UTF-8
  encoding: utf-8
  languages: [en-US]
  limits: { default_items: 100, max_items: 100 }
  map: { url: "", attribution: "" }
  manager:
    name: TinyDB
    connection: ${DATA}/jobs.db
    output_dir: ${DATA}
logging: { level: ERROR }
metadata:
  identification: { title: Echo, description: Echo, keywords: [echo] }
resources:
  echo:
    type: process
    processor: { name: Echo }
