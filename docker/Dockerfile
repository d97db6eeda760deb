# MongoDB from this machine's own programs, for where the official image cannot be pulled.
# context.sh gathers rootfs/ and shows how to build by hand.
FROM scratch
COPY rootfs/ /
ENV PATH=/bin LD_LIBRARY_PATH=/lib
VOLUME /data/db
CMD ["mongod", "--bind_ip_all"]
