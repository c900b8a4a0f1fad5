<!-- Debezium's connector for PostgreSQL, as a plugin for the Connect of pom.xml. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>esker</groupId>
  <artifactId>test-debezium</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>io.debezium</groupId>
      <artifactId>debezium-connector-postgres</artifactId>
      <version>3.7.1.Final</version>
    </dependency>
  </dependencies>
</project>
