echo '{"completed": 4, "output_throughput": 80, "median_tpot_ms": 50}' >"$RESULT_DIR/$RESULT_FILENAME.json"
