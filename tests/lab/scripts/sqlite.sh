# Prints transactions that each add a row, numbered by how many rows it saw.
transactions() {
  echo .timeout 300000
  for ((i = 0; i < $2; i++)); do
    echo "BEGIN IMMEDIATE; INSERT INTO rows SELECT '$1', count(*), randomblob(999) FROM rows; COMMIT;"
  done
}
