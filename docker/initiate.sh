#!/bin/bash
# Initiates a replica set on 127.0.0.1, unless that is done, and waits for a primary.
#   initiate.sh SET_NAME PORT...
# It speaks the wire protocol itself, because an image built from Dockerfile has no mongosh.
export LC_ALL=C
set_name=$1
shift

# BSON is built as hexadecimal text, since a shell variable cannot hold a zero byte.
int32() { printf '%02x' $(($1 & 255)) $(($1 >> 8 & 255)) $(($1 >> 16 & 255)) $(($1 >> 24)); }
text() {
    local i
    for ((i = 0; i < ${#1}; i++)); do printf '%02x' "'${1:i:1}"; done
    printf 00
}
document() { echo "$(int32 $((${#1} / 2 + 5)))${1}00"; }
string() { echo "02$(text "$1")$(int32 $((${#2} + 1)))$(text "$2")"; }
object() { echo "03$(text "$1")$(document "$2")"; }
array() { echo "04$(text "$1")$(document "$2")"; }
number() { echo "10$(text "$1")$(int32 "$2")"; }

# Prints the next $1 bytes of standard input.
receive() {
    local i byte
    for ((i = 0; i < $1; i++)); do
        IFS= read -r -d '' -n 1 -t 30 byte || return
        printf '%02x' "'$byte"
    done
}

# Sends the command whose fields are $2 to port $1 as an OP_MSG, and prints the reply.
ask() (
    exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
    message=$(int32 1)$(int32 0)$(int32 2013)$(int32 0)00$(document "$2$(string '$db' admin)")
    message=$(int32 $((${#message} / 2 + 4)))$message
    escaped=
    for ((i = 0; i < ${#message}; i += 2)); do escaped+="\\x${message:i:2}"; done
    printf '%b' "$escaped" >&3
    size=$(receive 4 <&3) || exit
    receive $((16#${size:4:2}${size:2:2}${size:0:2} - 4)) <&3
) 2>/dev/null

members= index=0
for port; do
    members+=$(object $index "$(number _id $index)$(string host "127.0.0.1:$port")")
    index=$((index + 1))
done
initiate=$(object replSetInitiate "$(string _id "$set_name")$(array members "$members")")

while ((SECONDS < 180)); do
    # Refused until every member is up, and again once it has worked.
    ask "$1" "$initiate" >/dev/null
    for port; do
        if [[ $(ask "$port" "$(number hello 1)") == *"$(text isWritablePrimary)01"* ]]; then
            echo "$set_name is ready: its primary is 127.0.0.1:$port"
            exit 0
        fi
    done
    sleep 1
done
echo "$set_name has no primary after $SECONDS s: see the members' logs" >&2
exit 1
