import json
import sys

specs = json.load(sys.stdin)
print(json.dumps([f"{s['origin']}: doomed" for s in specs if "doomed" in str(s["settings"].get("rollout"))]))
